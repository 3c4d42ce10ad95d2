#include <fulmen/cli/heap.h>
#include <fulmen/cli/tensor_pool.h>

#include <climits>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace fulmen::detail {

void keep_freed_memory() {
  install_tensor_pool();
#ifdef __GLIBC__
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
}

void release_freed_memory() {
  trim_tensor_pool();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace fulmen::detail
