#include "harness/torch/data/image_files.hpp"

#include <ATen/ATen.h>
#include <archive.h>
#include <archive_entry.h>
#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <memory>
#include <regex>
#include <stdexcept>
#include <vector>

#include "harness/torch/data/svhn.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kCifarRecord = 1 + (3 * kImageSide * kImageSide);
constexpr std::int64_t kChunk = 1 << 16;

/// A file that zlib unpacks if it is gzipped.
class Stream {
 public:
  explicit Stream(fs::path path) : path_(std::move(path)), file_(gzopen(path_.c_str(), "rb"), gzclose) {
    if (!file_) fail("cannot be opened");
  }

  [[noreturn]] void fail(const std::string& what) const {
    throw std::runtime_error(fmt::format("{} {}", path_.string(), what));
  }

  /// Up to `count` bytes; fewer only at the end of the file.
  at::Tensor read_some(std::int64_t count) {
    const at::Tensor bytes = at::empty({count}, at::kByte);
    const auto got = static_cast<std::int64_t>(gzfread(bytes.data_ptr(), 1, count, file_.get()));
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) fail("cannot be read");
    if (status != Z_OK) fail(status == Z_BUF_ERROR ? "is cut off; download it again" : "is damaged; download it again");
    return bytes.narrow(0, 0, got);
  }

  at::Tensor read(std::int64_t count) {
    at::Tensor bytes = read_some(count);
    if (bytes.numel() < count)
      fail(fmt::format("is cut off, {} bytes short; download it again", count - bytes.numel()));
    return bytes;
  }

  std::int64_t read_big_endian() {
    return (read(4).to(at::kLong) * at::tensor({0x1000000, 0x10000, 0x100, 1})).sum().item<std::int64_t>();
  }

  /// Reading to the end is also what makes zlib verify the checksum.
  void expect_end() {
    if (read_some(1).numel() > 0) fail("is longer than its header says");
  }

 private:
  fs::path path_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

/// The files in `folder` and up to two levels below it, nearest first: archives unpack into folders of their own.
std::vector<fs::path> files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(
           folder, fs::directory_options::skip_permission_denied | fs::directory_options::follow_directory_symlink);
       entry != fs::recursive_directory_iterator(); ++entry) {
    if (entry.depth() == 2) entry.disable_recursion_pending();
    if (entry->is_regular_file()) files.push_back(entry->path());
  }
  std::ranges::sort(files, {}, [](const fs::path& p) { return std::pair{std::distance(p.begin(), p.end()), p}; });
  return files;
}

std::vector<fs::path> named(std::vector<fs::path> files, const std::string& pattern) {
  const std::regex expression(pattern, std::regex::icase);
  std::erase_if(files, [&](const fs::path& path) { return !std::regex_match(path.filename().string(), expression); });
  return files;
}

at::Tensor checked_labels(const Stream& stream, const at::Tensor& labels) {
  if (labels.numel() == 0) stream.fail("holds no images");
  if (const auto largest = labels.max().item<std::int64_t>(); largest >= kClasses) {
    stream.fail(fmt::format("has the label {}; labels must be 0 to {}", largest, kClasses - 1));
  }
  return labels.to(at::kLong);
}

Images from_cifar_records(const Stream& stream, const at::Tensor& bytes) {
  if (bytes.numel() % kCifarRecord != 0) {
    stream.fail(fmt::format("is cut off or no CIFAR-10 file: {} bytes are not whole records of {}", bytes.numel(),
                            kCifarRecord));
  }
  const at::Tensor records = bytes.view({bytes.numel() / kCifarRecord, kCifarRecord});
  const at::Tensor labels = checked_labels(stream, records.select(1, 0));
  return {.pixels = records.slice(1, 1).unflatten(1, {3, kImageSide, kImageSide}), .labels = labels};
}

Images joined(const std::vector<Images>& parts) {
  std::vector<at::Tensor> pixels;
  std::vector<at::Tensor> labels;
  for (const Images& part : parts) {
    pixels.push_back(part.pixels);
    labels.push_back(part.labels);
  }
  return {.pixels = at::cat(pixels), .labels = at::cat(labels)};
}

constexpr std::int64_t kMostCifarBytes = kMostImages / 5 * kCifarRecord;

Images read_cifar(const std::vector<fs::path>& files) {
  std::vector<Images> parts;
  for (int batch = 1; batch <= 5; ++batch) {
    const std::vector<fs::path> copies = named(files, fmt::format(R"(data_batch_{}\.bin(\.gz)?)", batch));
    if (copies.empty()) continue;
    Stream stream(copies.front());
    const at::Tensor bytes = stream.read_some(kMostCifarBytes + 1);
    if (bytes.numel() > kMostCifarBytes) stream.fail(fmt::format("has more than {} images", kMostImages / 5));
    parts.push_back(from_cifar_records(stream, bytes));
  }
  return joined(parts);
}

/// Hands libarchive the bytes that zlib has unpacked, since libarchive alone would not verify their checksum.
struct TarInput {
  Stream* stream;
  at::Tensor chunk;
  std::exception_ptr failure;

  static la_ssize_t read(archive* /*tar*/, void* self, const void** bytes) {
    TarInput& input = *static_cast<TarInput*>(self);
    try {
      input.chunk = input.stream->read_some(kChunk);
    } catch (const std::exception&) {
      input.failure = std::current_exception();
      return ARCHIVE_FATAL;
    }
    *bytes = input.chunk.const_data_ptr();
    return input.chunk.numel();
  }
};

/// The archive as it is downloaded.
Images read_cifar_archive(const fs::path& path) {
  Stream stream(path);
  TarInput input{.stream = &stream};
  const std::unique_ptr<archive, decltype(&archive_read_free)> tar(archive_read_new(), archive_read_free);
  const auto require = [&](bool fine) {
    if (input.failure) std::rethrow_exception(input.failure);
    if (!fine) stream.fail("is cut off or no CIFAR-10 archive; download it again");
  };
  archive_read_support_format_tar(tar.get());
  require(archive_read_open(tar.get(), &input, nullptr, TarInput::read, nullptr) == ARCHIVE_OK);
  Named<Images> parts;
  archive_entry* entry = nullptr;
  for (int status = 0; (status = archive_read_next_header(tar.get(), &entry)) != ARCHIVE_EOF;) {
    const std::int64_t size = status >= ARCHIVE_WARN ? archive_entry_size(entry) : -1;
    require(size >= 0 && size <= kMostCifarBytes && archive_entry_pathname(entry) != nullptr);
    const std::string name = fs::path(archive_entry_pathname(entry)).filename();
    if (!name.starts_with("data_batch_") || !name.ends_with(".bin")) continue;
    const at::Tensor bytes = at::empty({size}, at::kByte);
    require(archive_read_data(tar.get(), bytes.data_ptr(), size) == size);
    parts.set(name, from_cifar_records(stream, bytes));
  }
  require(true);
  while (stream.read_some(kChunk).numel() > 0) {
  }
  std::vector<Images> ordered;
  for (int batch = 1; batch <= 5; ++batch) {
    if (const Images* part = parts.find(fmt::format("data_batch_{}.bin", batch))) ordered.push_back(*part);
  }
  if (ordered.empty()) stream.fail("holds no data_batch_N.bin");
  return joined(ordered);
}

/// Checks that an IDX file holds bytes in so many dimensions, and returns the size of the first.
std::int64_t open_idx(Stream& stream, std::int64_t dimensions) {
  if (stream.read_big_endian() != 0x800 + dimensions) {
    stream.fail(fmt::format("is no IDX file of bytes in {} dimensions", dimensions));
  }
  const std::int64_t count = stream.read_big_endian();
  if (count > kMostImages) stream.fail(fmt::format("has {} items; the limit is {}", count, kMostImages));
  return count;
}

Images read_idx(const fs::path& image_path, const fs::path& label_path) {
  Stream images(image_path);
  const std::int64_t count = open_idx(images, 3);
  const std::int64_t height = images.read_big_endian();
  const std::int64_t width = images.read_big_endian();
  if (std::min(height, width) < 1 || std::max(height, width) > kImageSide) {
    images.fail(fmt::format("has images of {}×{}; each side must be 1 to {}", height, width, kImageSide));
  }
  Stream labels(label_path);
  if (const std::int64_t labelled = open_idx(labels, 1); labelled != count) {
    labels.fail(fmt::format("has {} labels for {} images", labelled, count));
  }
  const at::Tensor classes = checked_labels(labels, labels.read(count));
  const at::Tensor grey = images.read(count * height * width).view({count, 1, height, width});
  labels.expect_end();
  images.expect_end();
  const std::int64_t left = (kImageSide - width) / 2;
  const std::int64_t top = (kImageSide - height) / 2;
  const at::Tensor padded =
      at::constant_pad_nd(grey, {left, kImageSide - width - left, top, kImageSide - height - top});
  return {.pixels = padded.expand({-1, 3, -1, -1}), .labels = classes};
}

/// The data set's own folder, for a file that may lie in a folder named after itself, as some unpackers leave it.
fs::path home_of(const fs::path& file) {
  const fs::path folder = file.parent_path();
  return folder.filename().string().find("ubyte") != std::string::npos ? folder.parent_path() : folder;
}

}  // namespace

Images read_images(const fs::path& folder) {
  if (!fs::is_directory(folder)) throw std::runtime_error("it is not a folder; name the folder that holds the files");
  std::vector<fs::path> files = files_in(folder);
  const std::vector<fs::path> sets = named(
      files,
      R"(data_batch_[1-5]\.bin(\.gz)?|cifar-10-binary\.(tar|tar\.gz|tgz)|train-images[-.]idx3-ubyte(\.gz)?|train_32x32\.mat)");
  if (sets.empty() &&
      !named(files, R"(data_batch_[1-5](\.mat)?|cifar-10-(python|matlab)\.(tar|tar\.gz|tgz))").empty()) {
    throw std::runtime_error(
        "it holds CIFAR-10's Python or MATLAB version, which is not read; download the binary version, "
        "cifar-10-binary.tar.gz");
  }
  if (sets.empty()) {
    throw std::runtime_error(
        "it holds no training set; expected CIFAR-10's binary version (cifar-10-binary.tar.gz or data_batch_1.bin), "
        "SVHN's train_32x32.mat, or IDX files (train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not)");
  }

  const fs::path home = home_of(sets.front());
  for (const fs::path& other : sets) {
    if (home_of(other).lexically_relative(home).string().starts_with("..")) {
      throw std::runtime_error(
          fmt::format("it holds several data sets, in {} and {}; name one", home.string(), home_of(other).string()));
    }
  }
  if (const std::vector<fs::path> svhn = named(sets, R"(.*\.mat)"); !svhn.empty()) {
    if (svhn.size() == sets.size()) return read_svhn(svhn.front());
    throw std::runtime_error("it holds several data sets, SVHN and another; give each a folder of its own");
  }
  if (!named({sets.front()}, "cifar.*").empty()) return read_cifar_archive(sets.front());
  std::erase_if(files, [&](const fs::path& file) { return home_of(file) != home; });
  if (!named({sets.front()}, "data_batch.*").empty()) return read_cifar(files);
  const std::vector<fs::path> labels = named(files, R"(train-labels[-.]idx1-ubyte(\.gz)?)");
  if (labels.empty()) throw std::runtime_error(sets.front().string() + " has no train-labels-idx1-ubyte beside it");
  return read_idx(sets.front(), labels.front());
}

}  // namespace lockstep
