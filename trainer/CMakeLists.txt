fulmen_add_room(trainer
  SOURCES csv_logger.cpp devices.cpp fit_session.cpp metric_set.cpp metrics.cpp model_summary.cpp
          module.cpp module_on_device.cpp optimization.cpp placement.cpp progress_bar.cpp run.cpp
          run_context.cpp schedule_interval.cpp trainer.cpp trainer_options.cpp unused_options.cpp
          weights.cpp
          checkpoint/checkpoint.cpp checkpoint/checkpoint_loader.cpp
          checkpoint/checkpoint_search.cpp checkpoint/checkpointer.cpp checkpoint/module_flags.cpp
          checkpoint/rank_state.cpp checkpoint/relocation.cpp checkpoint/settings.cpp
          checkpoint/frozen_weights.cpp checkpoint/state_difference.cpp
          checkpoint/data_metadata.cpp checkpoint/trained_with.cpp logging/epoch_metrics.cpp
          logging/loop_metrics.cpp logging/metric_log.cpp logging/metric_store.cpp
          logging/pending_logs.cpp logging/run_output.cpp loops/batch_training.cpp
          loops/boundary.cpp loops/evaluation.cpp loops/fit.cpp loops/fit_loop.cpp
          loops/fit_plan.cpp loops/fit_validation.cpp readers/batch_reader.cpp
          readers/dataset_reader.cpp readers/stream_reader.cpp
  USES data metrics optim plugins
  PRIVATE ZLIB::ZLIB)
