// language_model [plain|fast|broken]: an LSTM that reads a long text in windows. `fast` decodes all the positions of
// a window at once. `broken` does so too, but leaves the last one out of the graph.
#include <torch/torch.h>

#include <iostream>
#include <lockstep/recorder.hpp>

namespace {

constexpr int kVocabulary = 50;
constexpr int kWindow = 32;
constexpr int kStreams = 8;

struct LanguageModel : torch::nn::Module {
  torch::nn::Embedding embedding = register_module("embedding", torch::nn::Embedding(kVocabulary, 32));
  torch::nn::LSTM lstm =
      register_module("lstm", torch::nn::LSTM(torch::nn::LSTMOptions(32, 64).num_layers(2).dropout(0.2)));
  torch::nn::Linear decoder = register_module("decoder", torch::nn::Linear(64, kVocabulary));
};

torch::Tensor decode(LanguageModel& model, const torch::Tensor& features, const std::string& variant) {
  if (variant == "fast") return model.decoder(features.flatten(0, 1));
  if (variant == "broken")
    return model.decoder(torch::cat({features.slice(0, 0, -1), features.slice(0, -1).detach()}).flatten(0, 1));
  std::vector<torch::Tensor> logits;
  for (const torch::Tensor& position : features.unbind()) logits.push_back(model.decoder(position));
  return torch::cat(logits);
}

}  // namespace

int main(int argc, char** argv) {
  const std::string variant = argc > 1 ? argv[1] : "plain";
  torch::manual_seed(0);
  const torch::Tensor text = torch::randint(1, 4, {(200 * kWindow) + 1, kStreams}).cumsum(0) % kVocabulary;
  LanguageModel model;
  torch::optim::RMSprop optimizer(model.parameters(), 3e-3);
  lockstep::Recorder recorder(model, optimizer);

  std::optional<std::tuple<torch::Tensor, torch::Tensor>> state;
  for (int start = 0; start + kWindow < text.size(0); start += kWindow) {
    const auto [features, next] = model.lstm(model.embedding(text.narrow(0, start, kWindow)), state);
    state = {std::get<0>(next).detach(), std::get<1>(next).detach()};
    const torch::Tensor loss =
        torch::cross_entropy_loss(decode(model, features, variant), text.narrow(0, start + 1, kWindow).flatten());
    optimizer.zero_grad();
    loss.backward();
    torch::nn::utils::clip_grad_norm_(model.parameters(), 0.25);
    recorder.step(optimizer);
    if (start % (40 * kWindow) == 0) std::cout << start << ": " << loss.item<float>() << "\n";
  }
}
