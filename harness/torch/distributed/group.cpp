#include "harness/torch/distributed/group.hpp"

#include <ATen/ATen.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <numeric>
#include <set>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <torch/csrc/distributed/c10d/comm.hpp>
#include <torch/csrc/distributed/c10d/logger.hpp>
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "harness/torch/distributed/gpu_transport.hpp"
#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/gpu/links.hpp"

namespace lockstep {
namespace {

using Store = c10::intrusive_ptr<c10d::Store>;
using Backend = c10::intrusive_ptr<c10d::Backend>;
using BackendType = c10d::ProcessGroup::BackendType;

/// A rank waits for its next message while the leader does other work. Gloo notices by itself if a process has died.
constexpr std::chrono::hours kPatience(24);
/// NCCL does not notice, so a rank gives its GPU up after so many of a step's timeouts. The leader has spoken by then.
constexpr int kTimeoutsOnGpu = 2;
/// The tag that keeps the messages of `send` apart from those of `gather`.
constexpr int kBetweenRanks = 1;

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
  std::chrono::seconds timeout;
  Store store;
  Backend messages;
  Backend gloo;
  c10::intrusive_ptr<c10d::ProcessGroup> training;
  std::optional<at::Device> gpu;
  bool own_gpus = false;
  std::string gpu_transport;
  std::string name = "lockstep";
  std::vector<int> ranks_in_job;
  std::map<std::string, std::unique_ptr<Group>> subgroups;
  std::vector<std::pair<c10::intrusive_ptr<c10d::Work>, at::Tensor>> sending;

  void open() {
    messages = open_gloo(store, "messages", world);
    gloo = open_gloo(store, "training", world);
    training = c10::make_intrusive<c10d::ProcessGroup>(store, world.rank, world.size);
    training->setDefaultBackend(BackendType::GLOO);
    training->setBackend(at::kCPU, BackendType::GLOO, gloo);
  }

  void open_gpu(at::Device device, bool own) {
    gpu = device;
    own_gpus = own;
    const GpuTransport transport =
        gpu_transport_factory()({.store = c10::make_intrusive<c10d::PrefixStore>("gpu", store),
                                 .gloo = gloo,
                                 .own_gpus = own,
                                 .timeout = kTimeoutsOnGpu * timeout,
                                 .group_name = name});
    gpu_transport = transport.name;
    // As init_process_group(device_id=...) does. From 2.16 on, binding the device is what makes NCCL's communicator.
    if (transport.type == BackendType::NCCL) training->setBoundDeviceId(device);
    training->setBackend(at::kCUDA, transport.type, transport.backend);
    if (transport.type == BackendType::NCCL) transport.backend->eagerConnectSingleDevice(device);
  }

  /// Gloo sends only from the host.
  [[nodiscard]] at::Device sent_from(at::Device device) const { return gpu_transport == "Gloo" ? at::kCPU : device; }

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
  parts_->timeout = timeout;
  parts_->store = open_store(world, timeout);
  parts_->open();
}

Group::Group(std::unique_ptr<Parts> parts) : parts_(std::move(parts)) {}

Group::~Group() = default;

at::Device Group::use_gpu() {
  if (parts_->gpu) return *parts_->gpu;
  if (gpu::count() == 0) throw std::runtime_error("--device cuda: " + gpu::why_none());
  const at::Device device(at::kCUDA, static_cast<c10::DeviceIndex>(parts_->world.local_rank % gpu::count()));
  c10::impl::VirtualGuardImpl(at::kCUDA).setDevice(device);  // for good: a rank has one GPU
  std::set<std::string> distinct;
  for (const Message& other : gather({.fields = {{"gpu", gpu::runtime().identity(device)}}})) {
    distinct.insert(other.fields["gpu"].get<std::string>());
  }
  parts_->open_gpu(device, broadcast(Message{.fields = {{"own", std::ssize(distinct) == size()}}}).fields["own"]);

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

const Group& Group::among(const std::vector<int>& ranks) const {
  return std::ssize(ranks) == size() ? *this
                                     : subgroup(ranks, fmt::format("{}/{}", parts_->name, fmt::join(ranks, "-")));
}

const Group& Group::for_production() const {
  if (!parts_->gpu || at::globalContext().deterministicAlgorithms()) return *this;
  std::vector<int> all(size());
  std::iota(all.begin(), all.end(), 0);
  return subgroup(all, parts_->name + "/production");
}

const Group& Group::subgroup(const std::vector<int>& ranks, const std::string& name) const {
  std::unique_ptr<Group>& group = parts_->subgroups[name];
  if (!group) {
    auto parts = std::make_unique<Parts>();
    parts->world.rank = static_cast<int>(std::ranges::find(ranks, rank()) - ranks.begin());
    parts->world.size = static_cast<int>(ranks.size());
    parts->name = name;
    parts->timeout = parts_->timeout;
    parts->store = c10::make_intrusive<c10d::PrefixStore>(name, parts_->store);
    for (const int each : ranks) parts->ranks_in_job.push_back(rank_in_job(each));
    parts->open();
    group.reset(new Group(std::move(parts)));
  }
  if (parts_->gpu && !group->parts_->gpu) group->parts_->open_gpu(*parts_->gpu, parts_->own_gpus);
  return *group;
}

const Group& Group::along(const Mesh& mesh, Axis axis) const {
  std::int64_t stride = 1;
  for (const auto& [inner, ranks] : mesh) stride *= inner < axis ? ranks : 1;
  std::vector<int> ranks;
  for (std::int64_t place = 0; place < mesh.at(axis); ++place)
    ranks.push_back(static_cast<int>(rank() + ((place - (rank() / stride % mesh.at(axis))) * stride)));
  return among(ranks);
}

int Group::rank_in_job(int rank) const { return parts_->ranks_in_job.empty() ? rank : parts_->ranks_in_job[rank]; }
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

void Group::send(const Message& header, const at::Tensor& tensor, int rank) const {
  Message described = header;
  if (tensor.defined()) described.fields["tensor"] = {static_cast<int>(tensor.scalar_type()), tensor.sizes().vec()};
  parts_->carry(described.encoded(), [&](auto& held) {
    parts_->sending.emplace_back(parts_->messages->send(held, rank, kBetweenRanks), held[0]);
  });
  if (!tensor.defined()) return;
  std::vector<at::Tensor> held{tensor.detach().to(parts_->sent_from(tensor.device())).contiguous()};
  parts_->sending.emplace_back(parts_->training->send(held, rank, 0), held[0]);
}

void Group::finish_sending() const {
  for (const auto& [work, tensor] : std::exchange(parts_->sending, {})) work->wait();
}

std::pair<Message, at::Tensor> Group::receive(int rank, at::Device device) const {
  Message header = Message::decoded(
      parts_->carry({}, [&](auto& held) { parts_->messages->recv(held, rank, kBetweenRanks)->wait(); }));
  if (!header.fields.contains("tensor")) return {header, {}};
  const nlohmann::json form = header.fields["tensor"];
  header.fields.erase("tensor");
  std::vector<at::Tensor> held{
      at::empty(form[1].get<std::vector<std::int64_t>>(),
                at::TensorOptions(parts_->sent_from(device)).dtype(static_cast<at::ScalarType>(form[0].get<int>())))};
  parts_->training->recv(held, rank, 0)->wait();
  return {header, held[0].to(device)};
}

struct Group::Reducer::Parts {
  std::shared_ptr<c10d::Reducer> reducer;
  /// The Reducer takes for granted that it has one, as soon as its unused parameters change.
  std::shared_ptr<c10d::Logger> logger = std::make_shared<c10d::Logger>(reducer);
};

Group::Reducer::Reducer(const Group& group, const Tensors& parameters, std::int64_t bucket_bytes, bool find_unused,
                        const std::set<std::string>& sparse) {
  std::vector<at::Tensor> trained;
  std::vector<bool> expects_sparse;
  std::unordered_map<std::size_t, std::string> names;
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.requires_grad()) continue;
    names[trained.size()] = name;
    trained.push_back(parameter);
    expects_sparse.push_back(sparse.contains(name));
  }
  // Gradients arrive roughly backwards. After one step the Reducer rebuilds the buckets in the order that it saw.
  const std::int64_t first_bytes = std::min<std::int64_t>(bucket_bytes, c10d::kDefaultFirstBucketBytes);
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      trained, {static_cast<std::size_t>(first_bytes), static_cast<std::size_t>(bucket_bytes)}, expects_sparse));
  std::ranges::reverse(buckets);
  parts_ = std::make_unique<Parts>(
      Parts{construct<c10d::Reducer>(trained, buckets, group.parts_->training, expects_sparse, bucket_bytes,
                                     find_unused, /*gradient_as_bucket_view=*/false, names, first_bytes)});
  parts_->reducer->set_logger(parts_->logger);
}

Group::Reducer::~Reducer() = default;

void Group::Reducer::before_forward() {
  parts_->reducer->prepare_for_forward();
  parts_->reducer->rebuild_buckets();
}

void Group::Reducer::arm(const at::Tensor& loss) { parts_->reducer->prepare_for_backward({loss}); }

}  // namespace lockstep
