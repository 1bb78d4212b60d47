#pragma once

namespace lockstep {

/// The whole command line, over every scenario and mode that is linked in. Returns the exit status.
int main(int argc, char** argv);

}  // namespace lockstep
