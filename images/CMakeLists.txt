if(FULMEN_IMAGES)
  set(backend decoder.cpp jpeg.cpp png.cpp webp.cpp)
  set(libraries JPEG::JPEG PNG::PNG fulmen::exif fulmen::webp fulmen::webpdemux)
else()
  set(backend decoder_absent.cpp)
endif()
fulmen_add_room(images
  SOURCES image_files.cpp image_folder_data.cpp transform.cpp ${backend}
  USES data
  PRIVATE OpenMP::OpenMP_CXX ${libraries})
