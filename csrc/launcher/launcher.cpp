// The calls on every launch's path, without Python's overhead. It links no GPU library: it opens
// the driver at run time. backends/cuda/launcher.py has the same class in Python.
#include <dlfcn.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace py = pybind11;

namespace {

using Address = std::uintptr_t;

struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A CUlaunchAttribute that asks for programmatic stream serialization.
struct Overlap {
  std::int64_t id = 6;
  int value[16] = {1};
};

// A CUlaunchConfig.
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Address stream;
  const Overlap *attributes;
  unsigned attribute_count;
};

class Launcher {
public:
  Launcher(const std::string &library, Address context)
      : library_(dlopen(library.c_str(), RTLD_NOW)), context_(context) {
    if (!library_)
      throw DriverError(dlerror());
    find(error_name_, "cuGetErrorName");
    find(get_context_, "cuCtxGetCurrent");
    find(set_context_, "cuCtxSetCurrent");
    find(encode_, "cuTensorMapEncodeTiled");
    find(fill_, "cuMemsetD32Async");
    find(launch_, "cuLaunchKernelEx");
  }

  // A thread that has made no CUDA call yet has no context.
  void activate() const {
    Address current = 0;
    check(get_context_(&current), "cuCtxGetCurrent");
    if (current != context_)
      check(set_context_(context_), "cuCtxSetCurrent");
  }

  py::bytes tensor_map(Address data, int element_bytes, std::array<std::uint64_t, 4> shape,
                       std::array<std::uint64_t, 4> strides, std::uint32_t box_rows) const {
    constexpr int kNoInterleave = 0, kSwizzle128 = 3, kPromoteL2To128 = 2, kFillZeros = 0;
    const std::uint64_t sizes[4] = {shape[3], shape[2], shape[1], shape[0]};
    std::uint64_t steps[3];
    // The stride of an axis of size 1 may be anything, but the driver wants it aligned too.
    for (int axis = 0; axis < 3; ++axis)
      steps[axis] = strides[2 - axis] * element_bytes / 16 * 16;
    const std::uint32_t box[4] = {128u / element_bytes, box_rows, 1, 1}, ones[4] = {1, 1, 1, 1};
    alignas(64) char map[128];
    activate();
    check(encode_(map, element_bytes - 1, 4, data, sizes, steps, box, ones, kNoInterleave,
                  kSwizzle128, kPromoteL2To128, kFillZeros),
          "cuTensorMapEncodeTiled");
    return {map, sizeof(map)};
  }

  void zero(Address data, std::size_t words, Address stream) const {
    activate();
    check(fill_(data, 0, words, stream), "cuMemsetD32Async");
  }

  void launch(Address function, unsigned blocks, unsigned threads, unsigned shared_bytes,
              Address stream, const py::tuple &parameters, bool overlap) const {
    std::array<void *, 32> pointers;
    for (std::size_t i = 0; i < parameters.size(); ++i)
      if (!(pointers.at(i) = PyBytes_AsString(parameters[i].ptr())))
        throw py::error_already_set();
    const Overlap attribute;
    const LaunchConfig config{{blocks, 1, 1}, {threads, 1, 1}, shared_bytes,
                              stream,         &attribute,      overlap};
    // A launch blocks while the stream's queue is full.
    py::gil_scoped_release unlocked;
    activate();
    check(launch_(&config, function, pointers.data(), nullptr), "cuLaunchKernelEx");
  }

private:
  template <class Function> void find(Function &function, const char *name) {
    function = reinterpret_cast<Function>(dlsym(library_, name));
    if (!function)
      throw DriverError(std::string("the CUDA driver has no ") + name);
  }

  void check(int status, const char *call) const {
    if (status == 0)
      return;
    const char *name = nullptr;
    error_name_(status, &name);
    throw DriverError(std::string(call) + " failed: " + (name ? name : std::to_string(status)));
  }

  void *library_;
  Address context_;
  int (*error_name_)(int, const char **);
  int (*get_context_)(Address *);
  int (*set_context_)(Address);
  int (*encode_)(void *, int, unsigned, Address, const std::uint64_t *, const std::uint64_t *,
                 const std::uint32_t *, const std::uint32_t *, int, int, int, int);
  int (*fill_)(Address, unsigned, std::size_t, Address);
  int (*launch_)(const LaunchConfig *, Address, void **, void **);
};

} // namespace

PYBIND11_MODULE(_launcher, module) {
  py::register_exception<DriverError>(module, "DriverError",
                                      py::module_::import("attnkit.errors").attr("KernelError"));
  py::class_<Launcher>(module, "Launcher")
      .def(py::init<const std::string &, Address>())
      .def("activate", &Launcher::activate)
      .def("tensor_map", &Launcher::tensor_map)
      .def("zero", &Launcher::zero)
      .def("launch", &Launcher::launch);
}
