#include <lockstep/main.hpp>

int main(int argc, char** argv) { return lockstep::main(argc, argv); }
