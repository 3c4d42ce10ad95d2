fulmen_add_room(models
  SOURCES fused_attention.cpp fused_batch_norm.cpp fused_gelu.cpp gpt.cpp labels.cpp
          language_model.cpp lstm.cpp mlp.cpp resnet.cpp transformer.cpp
  USES trainer)
fulmen_has_kernels(fulmen_models fast)
