#pragma once

// The other layers use c10d through this header alone.

#include <chrono>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "harness/torch/distributed/message.hpp"
#include "harness/torch/distributed/world.hpp"
#include "harness/torch/train/config.hpp"

namespace lockstep {

/// The ranks of a job, as one of them sees them. Every rank must make the same calls in the same order.
class Group {
 public:
  /// Meets the other ranks, over Gloo. `timeout` is that of a step.
  Group(const World& world, std::chrono::seconds timeout);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  /// Takes this rank's GPU, and opens a transport for its tensors. Throws unless an all-reduce then gives the right
  /// bytes.
  at::Device use_gpu();

  /// Some of these ranks, this one among them. All of those must ask.
  [[nodiscard]] const Group& among(const std::vector<int>& ranks) const;
  /// The same ranks, for a timed training. NCCL leaves NVLS out of a communicator that is opened while algorithms must
  /// be deterministic, so that gets one of its own.
  [[nodiscard]] const Group& for_production() const;
  /// The ranks that differ from this one only along that axis.
  [[nodiscard]] const Group& along(const Mesh& mesh, Axis axis) const;

  [[nodiscard]] int rank() const;
  /// The number that one of these ranks has in the whole job.
  [[nodiscard]] int rank_in_job(int rank) const;
  [[nodiscard]] int size() const;
  [[nodiscard]] bool has_own_gpus() const;
  /// Its name, once `use_gpu` has opened it.
  [[nodiscard]] std::string gpu_transport() const;

  /// From rank 0.
  void broadcast(const std::vector<at::Tensor>& tensors) const;
  /// Sums, in place.
  void all_reduce(const at::Tensor& tensor) const;
  /// `whole` is `size()` times as long as `part`.
  void all_gather(at::Tensor whole, at::Tensor part) const;
  void reduce_scatter(at::Tensor part, at::Tensor whole) const;

  /// Rank 0's message. Messages have a connection of their own, on which a rank may wait for as long as it takes.
  [[nodiscard]] Message broadcast(const Message& message) const;
  /// Every rank's message on rank 0, and none on the others.
  [[nodiscard]] std::vector<Message> gather(const Message& message) const;

  /// To one other rank, without waiting for it. The tensors must stay as they are until `finish_sending`.
  void send(const Message& header, const at::Tensor& tensor, int rank) const;
  void finish_sending() const;
  /// What that rank sent next. The tensor is on `device`, or undefined if it was.
  [[nodiscard]] std::pair<Message, at::Tensor> receive(int rank, at::Device device) const;

  /// c10d's Reducer, which averages gradients over the ranks in buckets while the backward pass runs.
  class Reducer {
   public:
    Reducer(const Group& group, const Tensors& parameters, std::int64_t bucket_bytes, bool find_unused,
            const std::set<std::string>& sparse);
    Reducer(const Reducer&) = delete;
    Reducer& operator=(const Reducer&) = delete;
    ~Reducer();

    void before_forward();
    /// Without this call, the next backward pass reduces nothing.
    void arm(const at::Tensor& loss);

   private:
    struct Parts;
    std::unique_ptr<Parts> parts_;
  };

 private:
  struct Parts;
  explicit Group(std::unique_ptr<Parts> parts);
  [[nodiscard]] const Group& subgroup(const std::vector<int>& ranks, const std::string& name) const;
  std::unique_ptr<Parts> parts_;
};

}  // namespace lockstep
