// The module runs its CPU work on PyTorch's threads. A libgomp of its own would be a second pool, which would spin
// against the first. So it defines the two entry points that GCC's code for core/executor.cpp calls, and links no
// libgomp.
#include <dlfcn.h>

namespace {

/// A lookup in a library goes on to those that it depends on, whatever names a wheel has given them.
template <class Function>
Function* from_pytorch(const char* name) {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  return library == nullptr ? nullptr : reinterpret_cast<Function*>(dlsym(library, name));
}

}  // namespace

extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {  // NOLINT: its name
  static auto* const parallel = from_pytorch<decltype(GOMP_parallel)>("GOMP_parallel");
  parallel != nullptr ? parallel(body, data, threads, flags) : body(data);  // a PyTorch may be built without OpenMP
}

/// Python always says how many threads to use.
extern "C" int omp_get_max_threads() { return 1; }
