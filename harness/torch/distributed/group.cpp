#include "harness/torch/distributed/group.hpp"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>

#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "harness/torch/distributed/gpu_transport.hpp"
#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/gpu/links.hpp"

namespace lockstep {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;
using BackendType = c10d::ProcessGroup::BackendType;

/// The leader keeps the time. This only ends a rank of a given job whose leader has vanished without a trace.
constexpr std::chrono::hours kPatience(24);

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Store open_store(const World& world, std::chrono::seconds timeout) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(world.port);
  // torchrun's agent serves the store itself, and keeps it over restarts.
  options.isServer = world.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.timeout = timeout;
  if (options.isServer) options.masterListenFd = number_from(kListenerVariable);
  return c10::make_intrusive<c10d::PrefixStore>("lockstep" + variable("TORCHELASTIC_RESTART_COUNT"),
                                                c10::make_intrusive<c10d::TCPStore>(world.address, options));
}

Backend open_gloo(const Store& store, const std::string& name, const World& world) {
  const auto options = c10d::ProcessGroupGloo::Options::create(kPatience);
  const std::string interface = variable("GLOO_SOCKET_IFNAME");
  options->devices.push_back(
      interface.empty() ? c10d::ProcessGroupGloo::createDefaultDevice()
                        : c10d::ProcessGroupGloo::createDeviceForInterface(interface.substr(0, interface.find(','))));
  return c10::make_intrusive<c10d::ProcessGroupGloo>(c10::make_intrusive<c10d::PrefixStore>(name, store), world.rank,
                                                     world.size, options);
}

/// Releases have added parameters to the constructor. Each gets the value that switches its feature off.
template <class Reducer, class... Arguments>
std::unique_ptr<Reducer> construct(const Arguments&... arguments) {
  if constexpr (std::is_constructible_v<Reducer, Arguments...>) {
    return std::make_unique<Reducer>(arguments...);
  } else if constexpr (std::is_constructible_v<Reducer, Arguments..., bool, bool>) {
    return std::make_unique<Reducer>(arguments..., false, false);
  } else {
    return std::make_unique<Reducer>(arguments..., false, false, std::vector<std::int64_t>());
  }
}

// Newer releases renamed these two, and warn of the old names.
void gather_into(auto& group, at::Tensor& whole, at::Tensor& part) {
  if constexpr (requires { group.all_gather_single(whole, part); }) {
    group.all_gather_single(whole, part)->wait();
  } else {
    group._allgather_base(whole, part)->wait();
  }
}

void scatter_into(auto& group, at::Tensor& part, at::Tensor& whole) {
  if constexpr (requires { group.reduce_scatter_single(part, whole); }) {
    group.reduce_scatter_single(part, whole)->wait();
  } else {
    group._reduce_scatter_base(part, whole)->wait();
  }
}

}  // namespace

struct Group::Parts {
  World world;
  Store store;
  Backend messages;
  Backend gloo;
  c10::intrusive_ptr<c10d::ProcessGroup> training;
  std::optional<at::Device> gpu;
  bool own_gpus = false;
  std::string gpu_transport;

  /// Its length first, so that the receiver can make room.
  at::Tensor carry(at::Tensor bytes, const std::function<void(std::vector<at::Tensor>&)>& move) const {
    std::vector<at::Tensor> held{at::full({1}, bytes.defined() ? bytes.numel() : 0, at::kLong)};
    move(held);
    held = {bytes.defined() ? std::move(bytes) : at::empty({held[0].item<std::int64_t>()}, at::kByte)};
    move(held);
    return held[0];
  }
};

Group::Group(const World& world, std::chrono::seconds timeout) : parts_(std::make_unique<Parts>()) {
  parts_->world = world;
  parts_->store = open_store(world, timeout);
  parts_->messages = open_gloo(parts_->store, "messages", world);
  parts_->gloo = open_gloo(parts_->store, "training", world);
  parts_->training = c10::make_intrusive<c10d::ProcessGroup>(parts_->store, world.rank, world.size);
  parts_->training->setDefaultBackend(BackendType::GLOO);
  parts_->training->setBackend(at::kCPU, BackendType::GLOO, parts_->gloo);
}

Group::~Group() = default;

at::Device Group::use_gpu() {
  if (parts_->gpu) return *parts_->gpu;
  if (gpu::count() == 0) throw std::runtime_error("--device cuda: " + gpu::why_none());
  const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(parts_->world.local_rank % gpu::count()));
  c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);  // for good: a rank has one GPU
  parts_->gpu = device;

  std::set<std::string> distinct;
  for (const Message& other : gather({.fields = {{"gpu", gpu::runtime().identity(device)}}})) {
    distinct.insert(other.fields["gpu"].get<std::string>());
  }
  parts_->own_gpus = broadcast(Message{.fields = {{"own", std::ssize(distinct) == size()}}}).fields["own"];
  const GpuTransport transport =
      gpu_transport_factory()({.store = c10::make_intrusive<c10d::PrefixStore>("gpu", parts_->store),
                               .gloo = parts_->gloo,
                               .own_gpus = parts_->own_gpus,
                               .timeout = kPatience});
  parts_->gpu_transport = transport.name;
  // As init_process_group(device_id=...) does. From 2.16 on, binding the device is what makes NCCL's communicator.
  if (transport.type == BackendType::NCCL) parts_->training->setBoundDeviceId(device);
  parts_->training->setBackend(at::kCUDA, transport.type, transport.backend);
  if (transport.type == BackendType::NCCL) transport.backend->eagerConnectSingleDevice(device);

  const at::Tensor sum = gpu::test_pattern(rank()).to(device);
  all_reduce(sum);
  at::Tensor rest = sum.cpu();
  for (int other = 0; other < size(); ++other) rest -= gpu::test_pattern(other);
  if (rest.count_nonzero().item<std::int64_t>() > 0) {
    throw std::runtime_error(
        "an all-reduce between the GPUs gives a wrong sum, so no training across them can be right. Try "
        "NCCL_P2P_DISABLE=1, and check the machine's IOMMU and PCIe ACS settings.");
  }
  return device;
}

int Group::rank() const { return parts_->world.rank; }
int Group::size() const { return parts_->world.size; }
bool Group::has_own_gpus() const { return parts_->own_gpus; }
std::string Group::gpu_transport() const { return parts_->gpu_transport; }

void Group::broadcast(const std::vector<at::Tensor>& tensors) const {
  constexpr std::size_t kBucketBytes = std::size_t{250} * 1024 * 1024;  // as DistributedDataParallel has it
  const at::NoGradGuard no_grad;
  if (!tensors.empty()) c10d::broadcast_coalesced(parts_->training, tensors, kBucketBytes);
}

void Group::all_reduce(const at::Tensor& tensor) const {
  std::vector<at::Tensor> tensors{tensor};
  parts_->training->allreduce(tensors)->wait();
}

void Group::all_gather(at::Tensor whole, at::Tensor part) const { gather_into(*parts_->training, whole, part); }

void Group::reduce_scatter(at::Tensor part, at::Tensor whole) const { scatter_into(*parts_->training, part, whole); }

Message Group::broadcast(const Message& message) const {
  return Message::decoded(parts_->carry(rank() == 0 ? message.encoded() : at::Tensor(),
                                        [&](auto& held) { parts_->messages->broadcast(held)->wait(); }));
}

std::vector<Message> Group::gather(const Message& message) const {
  if (rank() != 0) {
    parts_->carry(message.encoded(), [&](auto& held) { parts_->messages->send(held, 0, 0)->wait(); });
    return {};
  }
  std::vector<Message> all{message};
  for (int other = 1; other < size(); ++other) {
    all.push_back(
        Message::decoded(parts_->carry({}, [&](auto& held) { parts_->messages->recv(held, other, 0)->wait(); })));
  }
  return all;
}

struct Group::Reducer::Parts {
  std::unique_ptr<c10d::Reducer> reducer;
};

Group::Reducer::Reducer(const Group& group, const Tensors& parameters, std::int64_t bucket_bytes, bool find_unused) {
  std::vector<at::Tensor> trained;
  std::unordered_map<std::size_t, std::string> names;
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.requires_grad()) continue;
    names[trained.size()] = name;
    trained.push_back(parameter);
  }
  // Gradients arrive roughly backwards. After one step the Reducer rebuilds the buckets in the order that it saw.
  const std::int64_t first_bytes = std::min<std::int64_t>(bucket_bytes, c10d::kDefaultFirstBucketBytes);
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      trained, {static_cast<std::size_t>(first_bytes), static_cast<std::size_t>(bucket_bytes)}));
  std::ranges::reverse(buckets);
  parts_ = std::make_unique<Parts>(Parts{
      construct<c10d::Reducer>(trained, buckets, group.parts_->training, std::vector<bool>(trained.size()),
                               bucket_bytes, find_unused, /*gradient_as_bucket_view=*/false, names, first_bytes)});
}

Group::Reducer::~Reducer() = default;

void Group::Reducer::before_forward() {
  parts_->reducer->prepare_for_forward();
  parts_->reducer->rebuild_buckets();
}

void Group::Reducer::arm(const at::Tensor& loss) { parts_->reducer->prepare_for_backward({loss}); }

}  // namespace lockstep
