fulmen_add_room(data
  SOURCES batch.cpp built_in_data.cpp byte_pairs.cpp data_loader.cpp dataset.cpp fingerprint.cpp
          holdout.cpp idx.cpp idx_data.cpp names_state.cpp permutation.cpp pipeline_reader.cpp
          positive_class.cpp prefetcher.cpp split.cpp split_record.cpp tensor_data.cpp
          tensor_file.cpp text_corpus.cpp text_data.cpp text_holdout.cpp tokenized_corpus.cpp tokenizer.cpp
          vocabulary.cpp word_pieces.cpp word_splitter.cpp
  USES device formats
  PRIVATE ICU::uc OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB fulmen::pcre2)
target_include_directories(fulmen_data SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES} ${FULMEN_PCRE2_INCLUDES})
