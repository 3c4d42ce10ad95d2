if(FULMEN_TABLES)
  set(backend csv_dialect.cpp csv_reader.cpp parquet.cpp)
  set(libraries Arrow::arrow_shared Parquet::parquet_shared)
else()
  set(backend arrow_absent.cpp)
endif()
fulmen_add_room(tables
  SOURCES cell_block.cpp cell_store.cpp column_patterns.cpp features.cpp json_reader.cpp
          prediction_columns.cpp prompt_answer_data.cpp spellings.cpp
          table.cpp table_builder.cpp table_data.cpp table_module.cpp table_samples.cpp
          table_writer.cpp target.cpp target_classes.cpp
          text_classification_data.cpp token_rows.cpp ${backend}
  USES data
  PRIVATE ICU::uc OpenMP::OpenMP_CXX ${libraries})
target_include_directories(fulmen_tables SYSTEM PRIVATE ${FULMEN_JSON_INCLUDES})
