fulmen_add_library(EXCLUDE nccl.cpp nccl_absent.cpp USES precision PRIVATE Threads::Threads)
fulmen_add_cuda_source(fulmen_distributed nccl.cpp nccl_absent.cpp)

# LibTorch holds Gloo, but ships none of the headers that ProcessGroupGloo.hpp asks for.
set(stand_ins "${CMAKE_CURRENT_BINARY_DIR}/stand_ins")
foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT "${stand_ins}/gloo/${header}.h"
    CONTENT "#include <fulmen/distributed/gloo_declarations.h>\n")
endforeach()
target_include_directories(fulmen_distributed PRIVATE "${stand_ins}")
target_compile_definitions(fulmen_distributed PRIVATE
  USE_C10D_GLOO $<$<BOOL:${FULMEN_CUDA}>:USE_C10D_NCCL>)
