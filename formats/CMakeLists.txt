fulmen_add_room(formats
  SOURCES csv.cpp json_file.cpp pickle.cpp plot_file.cpp safetensors.cpp safetensors_file.cpp
          safetensors_header.cpp tensor_encoding.cpp torch_file.cpp zip_reader.cpp
  USES core
  PRIVATE ZLIB::ZLIB)
target_include_directories(fulmen_formats SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
fulmen_alias_header(core/safetensors.h formats/safetensors.h)
