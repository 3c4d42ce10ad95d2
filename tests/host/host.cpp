// Loads two plugins that each link fulmen: host FIRST SECOND RUN_FOLDER
#include <dlfcn.h>
#include <filesystem>
#include <future>
#include <iostream>
#include <span>

int main(int argc, char** argv) {
  const std::span words(argv, argc);
  const auto train_with = [&](void* plugin) {
    if (plugin == nullptr) std::abort();
    return reinterpret_cast<double (*)(const char*)>(dlsym(plugin, "train"))(words[3]);
  };
  void* first = dlopen(words[1], RTLD_NOW | RTLD_LOCAL);
  const double alone = train_with(first);
  void* second = dlopen(words[2], RTLD_NOW | RTLD_LOCAL);
  auto beside = std::async(std::launch::async, train_with, second);
  const bool agree = train_with(first) == alone && beside.get() == alone;
  dlclose(first);
  if (train_with(second) == alone && agree) std::cerr << "The plugins agree.\n";
  std::filesystem::remove_all(words[3]);
}
