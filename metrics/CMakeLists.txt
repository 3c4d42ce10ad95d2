fulmen_add_room(metrics
  SOURCES class_inputs.cpp classification.cpp metric.cpp metric_names.cpp ranking.cpp regression.cpp
  USES device)
