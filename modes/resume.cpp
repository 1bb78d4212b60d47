#include "modes/resume.hpp"

#include <torch/serialize.h>

#include <cstdio>
#include <limits>
#include <system_error>

#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

/// The file has no name, so that not even a kill leaves it behind.
Tensors through_a_file(const Tensors& tensors) {
  c10::Dict<std::string, at::Tensor> dictionary;
  for (const auto& [key, tensor] : copy_of(tensors)) dictionary.insert(key, tensor.cpu());
  const std::vector<char> written = torch::pickle_save(dictionary);

  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::tmpfile(), std::fclose);
  std::vector<char> read(written.size());
  if (!file || std::fwrite(written.data(), written.size(), 1, file.get()) != 1 ||
      std::fseek(file.get(), 0, SEEK_SET) != 0 || std::fread(read.data(), read.size(), 1, file.get()) != 1) {
    throw std::system_error(errno, std::generic_category(), "could not keep the checkpoint in a temporary file");
  }
  Tensors loaded;
  for (const auto& entry : torch::pickle_load(read).toGenericDict())
    loaded.set(entry.key().toStringRef(), entry.value().toTensor());
  return loaded;
}

/// Leaves what a new process would have, or worse. The tensors stay the same objects, since other modes hold them.
void wipe(Loop& loop) {
  for (const auto& [name, tensor] : loop.model.saved()) {
    tensor.detach().fill_(tensor.is_floating_point() ? std::numeric_limits<double>::quiet_NaN() : 0);
  }
  loop.optimizer->restore({});
  loop.average = {};
  loop.index = loop.batches_taken = loop.noise_drawn = 0;
}

Named<std::int64_t*> counters_of(Loop& loop) {
  return {
      {"position/step", &loop.index}, {"position/data", &loop.batches_taken}, {"position/noise", &loop.noise_drawn}};
}

void install_resume(Loop& loop) {
  Resume& mode = loop.part<Resume>();
  mode.collect = [&loop] {
    Tensors saved =
        counters_of(loop).map([](const std::int64_t* counter) { return at::scalar_tensor(*counter, at::kLong); });
    saved.merge(loop.model.parameters, "param/");
    saved.merge(loop.model.buffers, "buffer/");
    saved.merge(loop.optimizer->save(), "optim/");
    saved.merge(loop.average, "ema/");
    return saved;
  };
  mode.restore = [&loop](const Tensors& saved) {
    assign(loop.model.parameters, saved.under("param/"));
    assign(loop.model.buffers, saved.under("buffer/"));
    loop.optimizer->restore(saved.under("optim/"));
    loop.average = saved.under("ema/").map([&](const at::Tensor& mean) { return mean.to(loop.config.device); });
    for (const auto& [key, counter] : counters_of(loop)) *counter = saved[key].item<std::int64_t>();
  };
  loop.between_steps.then([&] {
    if (loop.index != Resume::kStep) return;
    const Tensors saved = through_a_file(mode.collect());
    wipe(loop);
    mode.restore(saved);
  });
}

const bool kHasResume = add_mode({.name = "resume",
                                  .features = {Feature::Checkpoints},
                                  .declare = [](TrainingConfig& config) { config.least_steps = Resume::kStep + 1; },
                                  .install = install_resume});

}  // namespace
}  // namespace lockstep
