// A call's cache key. It holds all that a planner may know, so `wire.decode_call` rebuilds the call from it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <bit>

namespace gems {

enum class Role : int64_t { Value, Tensor, Number, Tensors, Numbers, Generator };  // as in schema.py

// The low byte of an argument's first word, as in wire.py.
enum Tag : int64_t {
  kNone, kTensor, kBoolNumber, kIntNumber, kFloatNumber, kOddNumber, kGenerator,
  kList, kBool, kInt, kFloat, kString, kDevice,
};
enum TensorFlag : int64_t { kAligned = 1 << 16, kLazy = 1 << 17, kOnHost = 1 << 18, kElsewhere = 1 << 19 };

using Key = c10::SmallVector<int64_t, 48>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (const int64_t word : key) hash = (std::rotl(hash, 23) ^ static_cast<uint64_t>(word)) * 0x9E3779B97F4A7C15ull;
    return hash;
  }
};

// A key without its sizes, strides and large integers, which a template takes as its inputs. Equal ones share an input.
// Sizes of 0 and 1 stay in the key, since every planner asks for them, and so do small integers, such as dims.
struct Pattern {
  Key key;
  Key inputs;  // for each word of the call's key, its input register or -1

  Pattern(const Key& exact, c10::SmallVectorImpl<int64_t>& sizes) : key(exact), inputs(exact.size(), -1) {
    const auto take = [&](size_t at, int64_t least) {
      if (exact[at] < least) return;
      inputs[at] = std::find(sizes.begin(), sizes.end(), exact[at]) - sizes.begin();
      if (inputs[at] == std::ssize(sizes)) sizes.push_back(exact[at]);
      key[at] = least + inputs[at];
    };
    for (size_t at = 0; at < exact.size(); ++at) {
      const int64_t word = exact[at];
      switch (word & 0xFF) {
        case kTensor: for (int64_t left = 2 * (word >> 40); left > 0; --left) take(++at, 2); break;
        case kInt: take(++at, 16); break;
        case kFloat: ++at; break;
        case kString: at += word >> 8; break;
      }
    }
  }
};

// What differs between calls that have the same key.
struct Operand {
  const at::Tensor* tensor = nullptr;
  char* address = nullptr;  // of a tensor's data, or of a generator
  int64_t number = 0;       // an integer, or a double's bits
  bool is_float = false;

  double as_float() const { return is_float ? std::bit_cast<double>(number) : static_cast<double>(number); }
};

class Call {
 public:
  Key key;
  c10::SmallVector<Operand, 12> operands;

  explicit Call(c10::DeviceType device_type) : device_type_(device_type) {}

  void add(const c10::IValue& value, Role role, bool is_written) {
    if (value.isTensor()) return add_tensor(value.toTensor(), is_written);
    if (value.isNone()) return key.push_back(kNone);
    if (value.isList()) {
      const auto items = value.toListRef();
      key.push_back(kList | static_cast<int64_t>(items.size()) << 8);
      for (const c10::IValue& item : items) add(item, role, is_written);
    } else if (role == Role::Value) {
      add_value(value);
    } else if (value.isGenerator()) {
      const at::Generator generator = value.toGenerator();
      if (!generator.defined()) return key.push_back(kNone);
      key.push_back(kGenerator | (generator.device().type() == device_type_) << 8);
      operands.push_back({.address = reinterpret_cast<char*>(generator.unsafeGetGeneratorImpl())});
    } else if (value.isDouble()) {
      add_number(kFloatNumber, {.number = std::bit_cast<int64_t>(value.toDouble()), .is_float = true});
    } else if (value.isInt()) {
      add_number(kIntNumber, {.number = value.toInt()});
    } else if (value.isBool()) {
      add_number(kBoolNumber, {.number = value.toBool()});
    } else {
      add_number(kOddNumber, {});
    }
  }

 private:
  c10::DeviceType device_type_;

  void add_number(Tag tag, const Operand& operand) {
    key.push_back(tag);
    operands.push_back(operand);
  }

  void add_value(const c10::IValue& value) {
    if (value.isInt()) {
      key.append({kInt, value.toInt()});
    } else if (value.isBool()) {
      key.push_back(kBool | value.toBool() << 8);
    } else if (value.isDouble()) {
      key.append({kFloat, std::bit_cast<int64_t>(value.toDouble())});
    } else if (value.isDevice()) {
      const c10::Device device = value.toDevice();
      key.push_back(kDevice | (device.type() == device_type_) << 8 | (device.index() + 1) << 16);
    } else if (value.isString()) {
      const std::string& text = value.toStringRef();
      key.push_back(kString | static_cast<int64_t>(text.size()) << 8);
      for (const unsigned char letter : text) key.push_back(letter);
    } else {
      add_number(kOddNumber, {});  // such as a symbolic size; declined
    }
  }

  void add_tensor(const at::Tensor& tensor, bool is_written) {
    if (!tensor.defined()) return key.push_back(kNone);
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const c10::ScalarType dtype = tensor.scalar_type();
    const c10::Device device = impl.device();
    const bool has_values = holds_its_values(impl);
    Operand operand{.tensor = &tensor};
    // Only a write may ask for a mutable pointer: that makes a copy-on-write tensor copy.
    if (has_values) operand.address = static_cast<char*>(is_written ? impl.mutable_data() : const_cast<void*>(impl.data()));
    const bool is_wrapped = impl.is_wrapped_number();
    const bool is_foreign = device.type() != device_type_;
    const bool is_number = has_values && (is_wrapped || (is_foreign && device.is_cpu() && !impl.dim())) && read(operand, dtype);
    if (is_wrapped) {
      return add_number(!is_number ? kOddNumber : operand.is_float ? kFloatNumber : dtype == c10::kBool ? kBoolNumber : kIntNumber, operand);
    }
    const int64_t flags = (reinterpret_cast<uintptr_t>(operand.address) % 16 ? 0 : kAligned) | (has_values ? 0 : kLazy) |
        (!is_foreign ? 0 : device.is_cpu() ? kOnHost : kElsewhere);
    key.push_back(kTensor | static_cast<int64_t>(dtype) << 8 | flags | int64_t{device.index() + 1} << 24 | impl.dim() << 40);
    const c10::IntArrayRef sizes = impl.sizes(), strides = impl.strides();
    key.append(sizes.begin(), sizes.end());
    key.append(strides.begin(), strides.end());
    operands.push_back(operand);
  }

  // False for negative views, zero tensors and freed storage, and for named dims, which only stock passes on.
  template <class Impl>
  static bool holds_its_values(const Impl& impl) {
    if constexpr (requires { impl.has_named_tensor_meta(); }) {
      if (impl.has_named_tensor_meta()) return false;
    }
    return !impl.is_neg() && !impl._is_zerotensor() && impl.has_storage() && impl.storage_initialized();
  }

  static bool read(Operand& operand, c10::ScalarType dtype) {
    const auto as = [&operand]<class T>(T) {
      const T value = *reinterpret_cast<const T*>(operand.address);
      operand.is_float = !std::is_integral_v<T>;
      operand.number = operand.is_float ? std::bit_cast<int64_t>(static_cast<double>(value)) : static_cast<int64_t>(value);
      return true;
    };
    switch (dtype) {
      case c10::kDouble: return as(double{});
      case c10::kFloat: return as(float{});
      case c10::kHalf: return as(c10::Half{});
      case c10::kBFloat16: return as(c10::BFloat16{});
      case c10::kLong: return as(int64_t{});
      case c10::kInt: return as(int32_t{});
      case c10::kShort: return as(int16_t{});
      case c10::kChar: return as(int8_t{});
      case c10::kByte: return as(uint8_t{});
      case c10::kBool: return as(bool{});
      default: return false;
    }
  }
};

}  // namespace gems
