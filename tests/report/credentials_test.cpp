#include "harness/core/system/credentials.hpp"

#include <gtest/gtest.h>

namespace lockstep {
namespace {

TEST(Credentials, AreHiddenHoweverACommandGivesThem) {
  for (const auto& [command, shown] : std::vector<std::pair<std::string, std::string>>{
           {"HF_TOKEN=abc python t.py", "HF_TOKEN=*** python t.py"},
           {"export AWS_SECRET_ACCESS_KEY='a b'; t", "export AWS_SECRET_ACCESS_KEY=***; t"},
           {"t --hub_token abc --api-key=\"a b\" --lr 1", "t --hub_token *** --api-key=*** --lr 1"},
           {"sh -c 'PASSWORD=abc t'", "sh -c 'PASSWORD=*** t'"},
           {"t --db postgres://me:abc@db/runs", "t --db postgres://me:***@db/runs"},
           {"t hf_" + std::string(30, 'x'), "t ***"}}) {
    EXPECT_EQ(without_credentials(command), shown);
  }
}

TEST(Credentials, AreNotSeenInTheWordsOfAModel) {
  const std::string command = "HF_TOKEN=$MINE t --tokenizer gpt2 --max-tokens 8 --pad-token x --key-dim 4 --two-pass 1";
  EXPECT_EQ(without_credentials(command), command);
}

}  // namespace
}  // namespace lockstep
