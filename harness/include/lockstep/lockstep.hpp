// All that a scenario or a mode needs.
#pragma once

#include <torch/torch.h>

#include <lockstep/check.hpp>
#include <lockstep/main.hpp>
#include <lockstep/mode.hpp>
#include <lockstep/scenario.hpp>
#include <lockstep/scripted.hpp>
