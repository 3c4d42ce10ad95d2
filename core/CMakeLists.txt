fulmen_add_room(core
  SOURCES console.cpp descriptor.cpp encoding.cpp files.cpp folder_lock.cpp log_file.cpp
          mapped_file.cpp metric_mode.cpp name_patterns.cpp node.cpp option_types.cpp profiler.cpp
          progress_note.cpp random.cpp refusal.cpp schema.cpp signals.cpp state.cpp text.cpp
          version_folders.cpp
  PRIVATE ICU::uc)
target_include_directories(fulmen_core SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
