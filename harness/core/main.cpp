// lockstep-core: every verb that trains nothing, without LibTorch.

#include "harness/core/cli/program.hpp"

int main(int argc, char** argv) { return lockstep::run_program({}, {argv + 1, argv + argc}); }
