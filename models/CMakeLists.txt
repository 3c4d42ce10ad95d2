fulmen_add_room(models
  SOURCES fused_attention.cpp fused_batch_norm.cpp fused_gelu.cpp gpt.cpp gpt2_folder.cpp
          labels.cpp language_model.cpp lstm.cpp mlp.cpp resnet.cpp transformer.cpp
  USES trainer)
target_include_directories(fulmen_models SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
fulmen_has_kernels(fulmen_models fast)
