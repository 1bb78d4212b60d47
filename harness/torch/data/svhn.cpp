#include "harness/torch/data/svhn.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#ifdef LOCKSTEP_MATIO
#include <matio.h>
#endif

#include <map>
#include <memory>

namespace lockstep {

#ifdef LOCKSTEP_MATIO

namespace {

/// libmatio tells of a damaged file in its log, and may return what it has read so far.
thread_local std::string matio_complaint;

class MatFile {
 public:
  explicit MatFile(std::filesystem::path path) : path_(std::move(path)) {
    matio_complaint.clear();
    Mat_LogInitFunc("lockstep", [](int level, auto* message) {
      if (level <= MATIO_LOG_LEVEL_WARNING) matio_complaint = message;
    });
    file_.reset(Mat_Open(path_.c_str(), MAT_ACC_RDONLY));
    if (!file_) fail("cannot be read as a MATLAB file; download it again");
  }

  [[noreturn]] void fail(const std::string& what) const {
    throw std::runtime_error(fmt::format("{} {}", path_.string(), what));
  }

  /// Its shape in MATLAB's order, which `accept` may refuse before any data is read. The result has the axes reversed.
  at::Tensor read(const char* name,
                  const std::function<void(const std::vector<std::int64_t>&, at::ScalarType)>& accept) {
    static const std::map<matio_classes, at::ScalarType> kTypes{
        {MAT_C_UINT8, at::kByte}, {MAT_C_INT8, at::kChar},    {MAT_C_INT16, at::kShort},  {MAT_C_INT32, at::kInt},
        {MAT_C_INT64, at::kLong}, {MAT_C_SINGLE, at::kFloat}, {MAT_C_DOUBLE, at::kDouble}};
    const std::unique_ptr<matvar_t, decltype(&Mat_VarFree)> variable(Mat_VarReadInfo(file_.get(), name), Mat_VarFree);
    require_whole(true);
    if (!variable)
      fail(fmt::format("has no variable {}; it is cut off, or not one of SVHN's files of cropped digits", name));
    if (!kTypes.contains(variable->class_type) || variable->isComplex != 0)
      fail(fmt::format("has no plain numbers in {}", name));
    std::vector<std::int64_t> shape(variable->dims, variable->dims + variable->rank);
    accept(shape, kTypes.at(variable->class_type));
    require_whole(Mat_VarReadDataAll(file_.get(), variable.get()) == 0 && variable->data != nullptr);
    std::ranges::reverse(shape);
    return at::from_blob(variable->data, shape, kTypes.at(variable->class_type)).clone();
  }

 private:
  void require_whole(bool read) const {
    if (!read || !matio_complaint.empty())
      fail(fmt::format("is cut off or damaged; download it again ({})", matio_complaint));
  }

  std::filesystem::path path_;
  std::unique_ptr<mat_t, decltype(&Mat_Close)> file_{nullptr, Mat_Close};
};

}  // namespace

Images read_svhn(const std::filesystem::path& path) {
  MatFile file(path);
  std::int64_t count = 0;
  const at::Tensor pixels = file.read("X", [&](std::vector<std::int64_t> shape, at::ScalarType type) {
    if (shape.size() == 3) shape.push_back(1);  // MATLAB drops a last axis of one
    count = shape.back();
    if (shape != std::vector<std::int64_t>{kImageSide, kImageSide, 3, count} || type != at::kByte || count == 0) {
      file.fail(
          fmt::format("has an X of {} {}; it must be 32×32×3×N bytes", fmt::join(shape, "×"), c10::toString(type)));
    }
    if (count > kMostImages) file.fail(fmt::format("has {} images; the limit is {}", count, kMostImages));
  });
  const at::Tensor labels =
      file.read("y",
                [&](const std::vector<std::int64_t>& shape, at::ScalarType) {
                  const bool column =
                      shape.size() == 2 && std::ranges::min(shape) == 1 && std::ranges::max(shape) == count;
                  if (!column) file.fail(fmt::format("has {} labels for {} images", fmt::join(shape, "×"), count));
                })
          .flatten()
          .to(at::kDouble);
  const at::Tensor wrong = labels.masked_select((labels < 0) | (labels > kClasses) | (labels != labels.round()));
  if (wrong.numel() > 0) file.fail(fmt::format("has the label {}; labels must be 0 to 10", wrong[0].item<double>()));
  // The digit 0 has the label 10.
  return {.pixels = pixels.view({count, 3, kImageSide, kImageSide}).transpose(2, 3),
          .labels = labels.to(at::kLong) % kClasses};
}

#else

Images read_svhn(const std::filesystem::path& path) {
  throw std::runtime_error(path.string() +
                           " needs libmatio, which this build did not find; install it and build afresh");
}

#endif

}  // namespace lockstep
