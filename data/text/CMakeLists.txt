fulmen_add_library(USES data PRIVATE ICU::uc OpenMP::OpenMP_CXX fulmen::pcre2)
target_include_directories(fulmen_text SYSTEM PRIVATE ${FULMEN_PCRE2_INCLUDES})
