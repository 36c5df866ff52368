// Tensors cross from Python as plain tuples, so that the binding needs nothing of PyTorch's C++ ABI.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>

#include "anymask/tensor.h"
#include "core/check.h"

namespace nanobind::detail {

/// (address, element type, device index or -1, shape, strides, offset, bytes of storage). Without strides, the tensor
/// is contiguous. If its storage has been resized and no longer holds it, it has no data.
template <>
struct type_caster<anymask::Tensor> {
  NB_TYPE_CASTER(anymask::Tensor, const_name("tuple"))

  bool from_python(handle source, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    PyObject* fields = source.ptr();
    if (!isinstance<nanobind::tuple>(source) || PyTuple_Size(fields) != 7) return false;
    Numbers shape, strides;
    if (!shape.read(PyTuple_GetItem(fields, 3)) || !strides.read(PyTuple_GetItem(fields, 4))) return false;
    try {
      value = {PyLong_AsVoidPtr(PyTuple_GetItem(fields, 0)),
               static_cast<anymask::DType>(PyLong_AsLong(PyTuple_GetItem(fields, 1))),
               {static_cast<int>(PyLong_AsLong(PyTuple_GetItem(fields, 2)))},
               shape.span(),
               strides.span()};
    } catch (const std::exception&) {
      return false;
    }
    const int64_t offset = PyLong_AsLongLong(PyTuple_GetItem(fields, 5)) * anymask::size_of(value.dtype);
    if (offset + anymask::extent_of(value).end > PyLong_AsLongLong(PyTuple_GetItem(fields, 6))) value.data = nullptr;
    if (PyErr_Occurred() == nullptr) return true;
    PyErr_Clear();
    return false;
  }

 private:
  struct Numbers {
    std::array<int64_t, anymask::Tensor::kMaxRank> values{};
    Py_ssize_t count = 0;

    bool read(PyObject* numbers) {
      if (!isinstance<nanobind::tuple>(numbers)) return false;
      count = PyTuple_Size(numbers);
      if (count > anymask::Tensor::kMaxRank) return false;
      for (Py_ssize_t n = 0; n < count; ++n) values[n] = PyLong_AsLongLong(PyTuple_GetItem(numbers, n));
      return true;
    }

    std::span<const int64_t> span() const { return {values.data(), static_cast<size_t>(count)}; }
  };
};

}  // namespace nanobind::detail
