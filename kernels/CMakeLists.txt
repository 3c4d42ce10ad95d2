fulmen_add_room(kernels
  SOURCES activations.cpp attention.cpp attention_heads.cpp batch_norm.cpp convolution.cpp
          fast_kernels.cpp flat_values.cpp gemm.cpp linear_cross_entropy.cpp products.cpp
          rms_norm.cpp vector_code.cpp widening.cpp
  USES core)
fulmen_has_kernels(fulmen_kernels fast)
if(FULMEN_ONEDNN_LIBRARY)
  target_link_libraries(fulmen_kernels PRIVATE fulmen::onednn)
  target_include_directories(fulmen_kernels SYSTEM PRIVATE ${FULMEN_ONEDNN_INCLUDES})
  target_compile_definitions(fulmen_kernels PRIVATE FULMEN_ONEDNN)
endif()
