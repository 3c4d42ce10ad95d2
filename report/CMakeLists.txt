fulmen_add_room(report
  SOURCES chart.cpp findings.cpp layers.cpp markup.cpp page.cpp plots.cpp run_log.cpp
  USES formats)
