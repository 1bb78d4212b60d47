#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

TEST(Limits, InputPastOneIsRefusedUnderACapOnMemory) {
  for (const auto& [command, complaint] : std::vector<std::pair<std::string, std::string>>{
           {"./lockstep check ensemble --members 16385", "from 1 to 16384"},
           {"./lockstep check ensemble --steps 1000001", "from 1 to 1000000"},
           {"./lockstep check ensemble --replicas 65", "from 1 to 64"},
           {"./lockstep check ensemble --batch 4097", "from 1 to 4096"},
           {"./lockstep check resnet50/vmap --members 16384", "past the limit of 1000000000 in all"},
           {"./lockstep check resnet50/vmap --members 400", "tensors each is past the limit of 100000 in all"},
           {"truncate -s 50G h.csv && ./lockstep history h.csv", "the limit is 500000000"},
           {"truncate -s 50G r.json && ./lockstep report r.json", "the limit is 200000000"},
           {"mkdir t && truncate -s 50G t/trace.json && ./lockstep compare t u", "t/trace.json"},
           {"truncate -s 50G data_batch_1.bin && ./lockstep check vgg16/accumulate --data .",
            "more than 200000 images"},
       }) {
    const Exited outcome = Shell("ulimit -d 1500000 && ulimit -t 20 && " + command).wait();
    EXPECT_EQ(outcome.status, 2) << command;
    EXPECT_SAYS(outcome.out + outcome.err, complaint);
  }
}

}  // namespace
}  // namespace lockstep
