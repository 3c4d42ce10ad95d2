fulmen_add_room(kernels
  SOURCES flat_values.cpp vector_code.cpp widening.cpp
  USES core)
fulmen_has_kernels(fulmen_kernels fast)
