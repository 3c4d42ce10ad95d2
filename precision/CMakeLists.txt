fulmen_add_room(precision
  SOURCES autocast.cpp float32_losses.cpp grad_scaler.cpp gradients.cpp kernels.cpp
          master_weights.cpp seal.cpp snapshots.cpp widening.cpp
  USES core
  PRIVATE OpenMP::OpenMP_CXX)
