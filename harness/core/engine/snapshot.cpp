#include "harness/core/engine/snapshot.hpp"

#include <algorithm>

namespace lockstep {

void Snapshot::take(Record record, const Trainer& from) {
  if (!from.records_last()) {
    for (const auto& [key, array] : record) {
      Array copy = array;
      const Array* spare = record_.find(key);
      if (spare != nullptr && spare->bytes() == array.bytes() && spare->data.use_count() == 1) {
        copy.data = spare->data;
      } else {
        copy.allocate<char>();
      }
      std::copy_n(static_cast<const char*>(array.data.get()), array.bytes(),
                  static_cast<char*>(const_cast<void*>(copy.data.get())));
      record.set(key, std::move(copy));
    }
  }
  record_ = std::move(record);
}

}  // namespace lockstep
