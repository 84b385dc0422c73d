// A plan, as plan.py defines it, read from the words that `wire.encode_plan` writes.
#pragma once

#include <c10/core/ScalarType.h>

#include <bit>
#include <memory>
#include <mutex>
#include <vector>

namespace gems {

using Words = std::vector<int64_t>;

class Reader {
 public:
  explicit Reader(const int64_t* words) : next_(words) {}
  int64_t word() { return *next_++; }

  // A count, and then that many structs of words.
  template <class T = int64_t>
  std::vector<T> array() {
    const auto count = word();
    const auto* first = reinterpret_cast<const T*>(next_);
    next_ += count * static_cast<int64_t>(sizeof(T) / 8);
    return {first, first + count};
  }

  // A count, and then that many values that read themselves.
  template <class T>
  std::vector<T> each() {
    std::vector<T> items;
    const auto count = word();
    items.reserve(count);
    for (int64_t i = 0; i < count; ++i) items.emplace_back(*this);
    return items;
  }

 private:
  const int64_t* next_;
};

struct Guard {
  int64_t index, inside, integer_low, integer_high;
  double low, high;
};

struct Overlap {
  int64_t written, written_bytes, other, other_bytes, may_coincide;
};

struct Extent {
  int64_t operand_index, bytes, is_written, group;
};

enum Source : int64_t { kPointer, kInteger, kDouble, kNumberAsInteger, kNumberAsFloat, kRandom, kDescriptor };

struct Parameter {
  int64_t source, index, value;  // the value is a constant or a byte offset
};

struct Buffer {
  c10::ScalarType dtype;
  bool on_host;
  Words sizes, strides;

  explicit Buffer(Reader& in)
      : dtype(static_cast<c10::ScalarType>(in.word())), on_host(in.word()), sizes(in.array()), strides(in.array()) {}
};

struct Descriptor {
  Words words;

  explicit Descriptor(Reader& in) : words(in.array()) {}
};

struct Launch {
  Words kernel, grid;
  std::vector<Parameter> parameters;
  std::vector<Descriptor> descriptors;

  explicit Launch(Reader& in)
      : kernel(in.array()), grid(in.array()), parameters(in.array<Parameter>()), descriptors(in.each<Descriptor>()) {}
};

struct Result {
  enum Kind : int64_t { kUndefined, kTensor, kTensors, kInteger } kind;
  Words values;  // operand indices, or the integer

  explicit Result(Reader& in) : kind(static_cast<Kind>(in.word())), values(in.array()) {}
};

struct Plan {
  enum Outcome : int64_t { kRun, kResize, kDecline, kUnsupported, kHandOver, kStillCompiling } outcome;
  int64_t* tally;
  int64_t ambient_mask, ambient = 0;
  int64_t deadline = 0;  // of kStillCompiling, in milliseconds
  std::vector<Guard> guards;
  int device;
  std::vector<Overlap> overlaps;
  std::vector<Extent> extents;
  std::vector<Buffer> buffers;  // for kResize, the one layout to give to the operand `resized`
  int64_t resized;
  Words random;  // none, or the generator's operand index (or -1), the default generator's address, and the increment
  std::vector<Launch> launches;
  Words bumps;
  std::vector<Result> results;
  mutable std::mutex disjoint_mutex;
  mutable std::vector<const char*> last_disjoint;  // the addresses of `extents` in the last call that had no overlap

  explicit Plan(Reader in)
      : outcome(static_cast<Outcome>(in.word())),
        tally(reinterpret_cast<int64_t*>(in.word())),
        ambient_mask(in.word()),
        guards(in.array<Guard>()),
        device(static_cast<int>(in.word())),
        overlaps(in.array<Overlap>()),
        extents(in.array<Extent>()),
        buffers(in.each<Buffer>()),
        resized(in.word()),
        random(in.array()),
        launches(in.each<Launch>()),
        bumps(in.array()),
        results(in.each<Result>()) {}
};

std::shared_ptr<Plan> read_plan(const int64_t* words);

}  // namespace gems
