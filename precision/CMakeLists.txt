fulmen_add_room(precision
  SOURCES autocast.cpp chunks.cpp cuda_rules.cpp float8.cpp grad_scaler.cpp gradient_use.cpp
          gradients.cpp kernels.cpp master_weights.cpp named_tensors.cpp operand_casts.cpp
          recompute.cpp recurrent_layers.cpp scaled_gradient_guard.cpp shared_storage.cpp snapshots.cpp weight_casts.cpp
  USES formats kernels)
fulmen_has_kernels(fulmen_precision off)
