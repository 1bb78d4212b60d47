// All that a scenario, a mode or a recorded loop needs.
#pragma once

#include <torch/torch.h>

#include <lockstep/check.hpp>
#include <lockstep/main.hpp>
#include <lockstep/mode.hpp>
#include <lockstep/recorder.hpp>
#include <lockstep/scenario.hpp>
#include <lockstep/scripted.hpp>
