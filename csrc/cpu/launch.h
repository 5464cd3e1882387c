// Running a kernel now, or recording it to run later; see fastformer/backends/recording.py.
#pragma once

#include <array>
#include <functional>
#include <tuple>
#include <vector>

#include "python_tensors.h"

namespace ff {

using Object = py::handle;

// A recorded address is this bit, the number of an allocation and an offset.
constexpr std::uintptr_t kMadeUp = std::uintptr_t{1} << 62;
constexpr int kOffsetBits = 40;

struct Launch {
  std::function<void(const py::list& addresses)> run;
};

// Takes a Launch and the addresses that it uses. Set by the back end, and never freed.
inline py::handle recorder;

template <class Kernel, std::size_t N>
auto run_now(const Kernel& kernel, const std::array<Tensor, N>& tensors) {
  const int threads = py::cast<int>(torch->thread_count());
  const py::gil_scoped_release release;
  return std::apply([&](const auto&... each) { return kernel(threads, each...); }, tensors);
}

// Calls kernel(threads, tensors...), or records that call if the tensors have no real addresses.
template <class Kernel, class... Tensors>
void submit(const Kernel& kernel, const Tensors&... arguments) {
  const std::array<Tensor, sizeof...(Tensors)> tensors = {arguments...};
  const auto address_of = [](const Tensor& t) { return reinterpret_cast<std::uintptr_t>(t.data); };
  if (!((address_of(arguments) | ...) & kMadeUp)) return run_now(kernel, tensors);

  py::list used;
  for (const Tensor& t : tensors) {
    if (t.data) used.append(address_of(t));
  }
  const auto run = [=](const py::list& addresses) {
    auto placed = tensors;
    for (Tensor& t : placed) {
      if (!t.data) continue;
      const std::uintptr_t address = address_of(t) ^ kMadeUp;
      void* start = PyLong_AsVoidPtr(addresses[address >> kOffsetBits].ptr());
      t.data = static_cast<char*>(start) + address % (std::uintptr_t{1} << kOffsetBits);
    }
    run_now(kernel, placed);
  };
  recorder(Launch{run}, used);
}

}  // namespace ff
