#include "harness/torch/data/image_files.hpp"

#include <gtest/gtest.h>
#include <zlib.h>

#include "harness/core/system/files.hpp"
#include "tests/paths.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

std::string big_endian(std::initializer_list<unsigned> numbers) {
  std::string bytes;
  for (const unsigned number : numbers) {
    for (const unsigned shift : {24U, 16U, 8U, 0U}) bytes += static_cast<char>(number >> shift);
  }
  return bytes;
}

std::string idx_images() { return big_endian({0x803, 2, 28, 28}) + std::string(784, 10) + std::string(784, 20); }
std::string idx_labels() { return big_endian({0x801, 2}) + "\x03\x09"; }
std::string cifar_record(char label) {
  return label + std::string(1024, 1) + std::string(1024, 2) + std::string(1024, 3);
}

class ImageFiles : public testing::Test {
 protected:
  ScratchFolder folder;

  void write_gzipped(const std::string& name, const std::string& bytes) {
    gzFile file = gzopen((folder.path() / name).c_str(), "wb");
    gzwrite(file, bytes.data(), bytes.size());
    gzclose(file);
  }

  std::string complaint() {
    try {
      read_images(folder.path());
    } catch (const std::runtime_error& error) {
      return error.what();
    }
    return "nothing";
  }

  void expect_idx_sample() {
    const Images images = read_images(folder.path());
    EXPECT_TRUE(images.labels.equal(at::tensor({3, 9}, at::kLong)));
    at::Tensor second = at::zeros({3, 32, 32}, at::kByte);
    second.slice(1, 2, 30).slice(2, 2, 30).fill_(20);
    EXPECT_TRUE(images.pixels[1].equal(second));
  }

  void expect_cifar_sample() {
    const Images images = read_images(folder.path());
    EXPECT_TRUE(images.labels.equal(at::tensor({4, 5, 6}, at::kLong)));
    EXPECT_TRUE(images.pixels[2].equal(at::tensor({1, 2, 3}, at::kByte).view({3, 1, 1}).expand({3, 32, 32})));
  }

  void write_cifar(const std::string& under) {
    folder.write(under + "data_batch_2.bin", cifar_record(6));
    folder.write(under + "data_batch_1.bin", cifar_record(4) + cifar_record(5));
    folder.write(under + "test_batch.bin", cifar_record(0));
  }
};

TEST_F(ImageFiles, IdxIsCentredInThreeChannels) {
  folder.write("MNIST/raw/train-images-idx3-ubyte", idx_images());
  folder.write("MNIST/raw/train-labels-idx1-ubyte", idx_labels());
  expect_idx_sample();
}

TEST_F(ImageFiles, IdxMayBeGzippedOrDotted) {
  write_gzipped("train-images.idx3-ubyte.gz", idx_images());
  folder.write("train-labels.idx1-ubyte.gz", idx_labels());  // a browser unpacked it and kept the name
  expect_idx_sample();
}

TEST_F(ImageFiles, IdxMayLieInFoldersOfItsOwnName) {
  folder.write("train-images-idx3-ubyte/train-images.idx3-ubyte", idx_images());
  folder.write("train-labels-idx1-ubyte/train-labels.idx1-ubyte", idx_labels());
  expect_idx_sample();
}

TEST_F(ImageFiles, CifarIsReadInOrderFromItsUnpackedFolder) {
  write_cifar("cifar-10-batches-bin/");
  expect_cifar_sample();
}

TEST_F(ImageFiles, CifarIsReadFromItsArchive) {
  write_cifar("cifar-10-batches-bin/");
  const std::string pack = "cd '" + folder.path().string() + "' && tar czf cifar-10-binary.tar.gz cifar-10-batches-bin";
  ASSERT_EQ(std::system(pack.c_str()), 0);  // NOLINT(bugprone-command-processor)
  expect_cifar_sample();
  std::filesystem::remove_all(folder.path() / "cifar-10-batches-bin");
  expect_cifar_sample();
}

TEST_F(ImageFiles, EveryCutOfAFileIsNamed) {
  folder.write("train-labels-idx1-ubyte", idx_labels());
  write_gzipped("whole", idx_images());
  for (const std::string& whole : {idx_images(), folder.read("whole")}) {
    for (std::size_t length = 0; length < whole.size(); length += 1 + (length / 64)) {
      folder.write("train-images-idx3-ubyte", whole.substr(0, length));
      EXPECT_SAYS(complaint(), "train-images-idx3-ubyte is cut off") << length;
    }
  }
}

#ifdef LOCKSTEP_MATIO
std::string svhn(const std::string& name) {
  return read_file(kSourceFolder + ("/tests/fixtures/svhn/" + name + ".mat"), 100'000);
}

TEST_F(ImageFiles, SvhnIsTurnedFromColumnsToRowsWithTenAsZero) {
  for (const char* name : {"compressed", "plain"}) {
    folder.write("svhn/train_32x32.mat", svhn(name));
    const Images images = read_images(folder.path());
    EXPECT_TRUE(images.labels.equal(at::tensor({0, 1, 9}, at::kLong)));
    EXPECT_EQ(images.pixels[2][1][5][7].item<int>(), (10 * 2) + (50 * 1) + 5 + (2 * 7));
  }
}

TEST_F(ImageFiles, ABadOrCutSvhnFileIsNamed) {
  for (const auto& [name, cause] : {std::pair{"few-labels", "has 2×1 labels for 3 images"},
                                    {"bad-label", "has the label 11"},
                                    {"other-shape", "has an X of 28×32×3×3"},
                                    {"other-names", "has no variable X"}}) {
    folder.write("train_32x32.mat", svhn(name));
    EXPECT_SAYS(complaint(), cause);
  }
  for (const std::string& whole : {svhn("compressed"), svhn("plain")}) {
    // The last bytes of a stream are its checksum, without which the data is still whole.
    for (std::size_t length = 0; length + 12 < whole.size(); length += 1 + (length / 64)) {
      folder.write("train_32x32.mat", whole.substr(0, length));
      EXPECT_SAYS(complaint(), "train_32x32.mat ") << length;
    }
  }
}
#else
TEST_F(ImageFiles, SvhnIsTurnedFromColumnsToRowsWithTenAsZero) { GTEST_SKIP() << "this build has no libmatio"; }
#endif

TEST_F(ImageFiles, CifarsPicklesGetTheNameOfTheRightDownload) {
  folder.write("cifar-10-batches-py/data_batch_1", "\x80\x02}");
  EXPECT_SAYS(complaint(), "download the binary version, cifar-10-binary.tar.gz");
}

TEST_F(ImageFiles, BadContentsAreNamed) {
  EXPECT_SAYS(complaint(), "holds no training set");
  folder.write("train-images-idx3-ubyte", idx_images());
  EXPECT_SAYS(complaint(), "has no train-labels-idx1-ubyte");
  folder.write("train-labels-idx1-ubyte", big_endian({0x801, 3}) + "abc");
  EXPECT_SAYS(complaint(), "has 3 labels for 2 images");
  folder.write("train-labels-idx1-ubyte", big_endian({0x801, 2}) + "\x01\x1a");
  EXPECT_SAYS(complaint(), "has the label 26");
  folder.write("train-images-idx3-ubyte", big_endian({0x803, 4'000'000'000, 28, 28}));
  EXPECT_SAYS(complaint(), "the limit is 1000000");
  folder.write("train-images-idx3-ubyte", "<html>Not found</html>");
  EXPECT_SAYS(complaint(), "is no IDX file");
}

TEST_F(ImageFiles, ACutCifarFileAndTwoDataSetsAreRefused) {
  folder.write("one/data_batch_1.bin", cifar_record(1).substr(0, 3000));
  EXPECT_SAYS(complaint(), "data_batch_1.bin is cut off");
  write_cifar("two/");
  EXPECT_SAYS(complaint(), "several data sets");
}

}  // namespace
}  // namespace lockstep
