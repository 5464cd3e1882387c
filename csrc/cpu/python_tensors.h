// Reading torch's tensors through their Python attributes.
#pragma once

#include <pybind11/pybind11.h>

#include <string>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "api.h"

namespace py = pybind11;

// An attribute's name, made once: Python caches look-ups by the address of an interned string.
#define FF_NAME(name)                                                    \
  [] {                                                                   \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return py::handle(interned);                                         \
  }()

namespace ff {

// Set when the module is imported, and never freed: the interpreter may be gone by then.
struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object thread_count = module.attr("get_num_threads");
  py::object dtypes[6] = {module.attr("float32"), module.attr("bfloat16"), module.attr("float16"),
                          module.attr("bool"),    module.attr("int32"),    module.attr("int64")};
};
inline const Torch* torch;

// Makes neither a bound method nor a tuple of arguments.
template <class... Arguments>
py::object call_method(py::handle object, py::handle name, const Arguments&... arguments) {
  PyObject* const stack[] = {object.ptr(), arguments.ptr()...};
  PyObject* result = PyObject_VectorcallMethod(name.ptr(), stack, std::size(stack), nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline DType to_dtype(py::handle dtype) {
  for (int i = 0; i < 6; ++i) {
    if (dtype.is(torch->dtypes[i])) return static_cast<DType>(i);
  }
  throw py::type_error("no CPU kernel takes " + std::string(py::str(dtype)));
}

inline char* to_address(py::handle object) {
  void* address = PyLong_AsVoidPtr(call_method(object, FF_NAME(data_ptr)).ptr());
  if (!address) throw py::value_error("a CPU kernel got a tensor that has no memory");
  return static_cast<char*>(address);
}

inline Index count_elements(py::handle object) {
  return PyLong_AsLongLong(call_method(object, FF_NAME(numel)).ptr());
}

// A contiguous tensor of a known size, as a matrix. That spares asking for its shape and strides.
inline Tensor to_matrix(py::handle object, Index rows, Index width) {
  if (object.is_none()) return {};
  const DType dtype = to_dtype(py::getattr(object, FF_NAME(dtype)));
  return {to_address(object), dtype, 2, {rows, width, 1, 1}, {width, 1}};
}

inline Tensor to_vector(py::handle object, Index size) { return to_matrix(object, size, 1); }

inline Tensor to_tensor(py::handle object) {
  Tensor t;
  if (object.is_none()) return t;
  const py::tuple shape = py::getattr(object, FF_NAME(shape));
  const py::tuple strides = call_method(object, FF_NAME(stride));
  if (shape.size() > 4) throw py::value_error("a CPU kernel got a tensor of more than four axes");
  t.rank = shape.size();
  for (int axis = 0; axis < t.rank; ++axis) {
    t.size[axis] = py::cast<Index>(shape.begin()[axis]);
    t.stride[axis] = t.size[axis] == 1 ? 0 : py::cast<Index>(strides.begin()[axis]);
  }
  t.dtype = to_dtype(py::getattr(object, FF_NAME(dtype)));
  if (t.elements()) t.data = to_address(object);
  return t;
}

// A tensor about to be written in full. Faulting in fresh 4 KB pages can cost more than the kernel
// itself, so large results ask for huge pages.
inline Tensor result(const Tensor& t) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(t.data);
  const std::uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const std::uintptr_t end = (address + t.elements() * size_of(t.dtype)) & ~(kHugePage - 1);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  return t;
}

}  // namespace ff
