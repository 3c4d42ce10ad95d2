fulmen_add_room(precision
  SOURCES autocast.cpp buffer_snapshot.cpp grad_scaler.cpp seal.cpp gradients.cpp
          kernels.cpp widening.cpp
  USES core
  PRIVATE OpenMP::OpenMP_CXX)
