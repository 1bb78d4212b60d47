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
           {"SECRET_KEY_BASE=abc t --comet-key abc WANDB.API_KEY abc",
            "SECRET_KEY_BASE=*** t --comet-key *** WANDB.API_KEY ***"},
           {"t 's3://me:a/c@db/x?sig=abc&v=1'", "t 's3://me:***@db/x?sig=***&v=1'"},
           {"t -H 'Authorization: Token abcdefgh' '{api_key: abc }'",
            "t -H 'Authorization: Token ***' '{api_key: *** }'"},
           {"t --hf-tokens a,b --api_keys=c", "t --hf-tokens *** --api_keys=***"},
           {"t hf_" + std::string(30, 'x'), "t ***"}}) {
    EXPECT_EQ(without_credentials(command), shown);
  }
}

TEST(Credentials, AreNotSeenInTheWordsOfAModel) {
  const std::string command =
      "HF_TOKEN=$MINE t --tokenizer gpt2 --max-tokens 8 --pad-token x --key-dim 4 --two-pass 1 --text-key body";
  EXPECT_EQ(without_credentials(command), command);
}

}  // namespace
}  // namespace lockstep
