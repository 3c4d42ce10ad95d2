fulmen_add_room(core
  SOURCES console.cpp csv.cpp descriptor.cpp encoding.cpp files.cpp folder_lock.cpp json_file.cpp
          log_file.cpp name_patterns.cpp
          mapped_file.cpp node.cpp option_types.cpp pickle.cpp profiler.cpp random.cpp
          safetensors.cpp safetensors_file.cpp safetensors_header.cpp schema.cpp signals.cpp state.cpp
          tensor_encoding.cpp text.cpp torch_file.cpp version_folders.cpp
  PRIVATE Iconv::Iconv)
target_include_directories(fulmen_core SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
