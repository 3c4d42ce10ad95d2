fulmen_add_room(kernels
  SOURCES activations.cpp attention.cpp attention_heads.cpp batch_norm.cpp convolution.cpp
          fast_kernels.cpp flat_values.cpp gemm.cpp linear_cross_entropy.cpp products.cpp
          rms_norm.cpp tied_embedding.cpp vector_code.cpp widening.cpp winograd.cpp
  USES device)
fulmen_has_kernels(fulmen_kernels fast)
target_link_libraries(fulmen_kernels PRIVATE ${CMAKE_DL_LIBS})
