fulmen_add_room(trainer
  SOURCES csv_logger.cpp devices.cpp metrics.cpp model_summary.cpp module.cpp module_on_device.cpp
          optimization.cpp placement.cpp progress_bar.cpp run.cpp run_controls.cpp run_logging.cpp
          run_ranks.cpp run_state.cpp run_step.cpp trainer.cpp trainer_options.cpp
          unused_options.cpp weights.cpp checkpoint/checkpoint.cpp checkpoint/checkpoint_loader.cpp
          checkpoint/checkpoint_search.cpp checkpoint/module_flags.cpp checkpoint/rank_state.cpp
          checkpoint/relocation.cpp checkpoint/settings.cpp checkpoint/state_difference.cpp
          logging/loop_metrics.cpp logging/metric_store.cpp logging/pending_logs.cpp
          logging/run_output.cpp loops/batch_training.cpp loops/evaluation.cpp loops/fit_loop.cpp
          loops/fit_plan.cpp loops/fit_resume.cpp loops/prediction.cpp
  USES data optim plugins
  PRIVATE ZLIB::ZLIB)
