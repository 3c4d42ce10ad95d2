# Each may include only those before it, and the public headers at the top. They are one library,
# since each further one would parse LibTorch's headers again.
set(layers readers logging hooks checkpoint loops run)
fulmen_add_library(FOLDERS ${layers} USES data metrics plugins PRIVATE ZLIB::ZLIB)

list(JOIN layers , layers)
add_custom_command(TARGET fulmen_trainer PRE_LINK VERBATIM
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR} -DLAYERS=${layers}
    -P ${PROJECT_SOURCE_DIR}/cmake/check_layers.cmake)
