fulmen_add_room(exported
  SOURCES archive.cpp arguments.cpp arithmetic.cpp data_agreement.cpp exported.cpp
          exported_network.cpp fuse.cpp fusions.cpp graph_facts.cpp graph_reader.cpp interpreter.cpp
          manifest.cpp metric_specs.cpp mixed_types.cpp module_tree.cpp network.cpp on_gpu.cpp
          operators.cpp pattern.cpp program.cpp signature.cpp size_expression.cpp
  USES trainer)
target_include_directories(fulmen_exported SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
