fulmen_add_room(data
  SOURCES batch.cpp data_loader.cpp dataset.cpp idx.cpp idx_data.cpp permutation.cpp prefetcher.cpp
          tensor_data.cpp text_corpus.cpp text_data.cpp
  USES core device
  PRIVATE OpenMP::OpenMP_CXX Threads::Threads ZLIB::ZLIB)
