fulmen_add_room(precision
  SOURCES autocast.cpp chunks.cpp flat_values.cpp float32_tensors.cpp grad_scaler.cpp
          gradients.cpp operand_casts.cpp shared_storage.cpp
          kernels.cpp master_weights.cpp seal.cpp snapshots.cpp vector_code.cpp widening.cpp
  USES formats)
fulmen_has_kernels(fulmen_precision off)
