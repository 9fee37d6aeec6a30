cmake_minimum_required(VERSION 3.18)
project(tripguard LANGUAGES NONE)

option(TRIPGUARD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(TRIPGUARD_PRECOMPILE "Precompile the standard headers" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

# On a Python that the engine does not run on, the package installs without it, and `enable()` says why.
execute_process(COMMAND "${Python_EXECUTABLE}" -I "${PROJECT_SOURCE_DIR}/python/tripguard/_interpreter.py"
                OUTPUT_VARIABLE obstacle OUTPUT_STRIP_TRAILING_WHITESPACE)
if(obstacle)
  message(WARNING "${obstacle}, so the engine is left out.")
  install(FILES src/python/stand_in.py DESTINATION tripguard RENAME _core.py)
  return()
endif()

enable_language(CXX)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
if(NOT TRIPGUARD_SANITIZE)
  set(link_time_optimization LTO) # a call passes through many small functions in different files
endif()
nanobind_add_module(_core NOMINSIZE ${link_time_optimization} NB_SUPPRESS_WARNINGS ${sources})
target_include_directories(_core PRIVATE src)
if(TRIPGUARD_PRECOMPILE)
  target_precompile_headers(_core PRIVATE <Python.h> <algorithm> <array> <memory> <optional> <span> <string>
                            <unordered_map> <unordered_set> <vector>)
endif()
target_link_libraries(_core PRIVATE ${CMAKE_DL_LIBS})
# Shape guards must round as Python does, so no fused multiply-add.
target_compile_options(_core PRIVATE -Wall -Wextra -Wno-missing-field-initializers -fno-strict-aliasing
                                     -ffp-contract=off -fno-plt)

if(TRIPGUARD_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  target_compile_options(_core PRIVATE ${sanitize} -O0 -g1)
  target_link_options(_core PRIVATE ${sanitize})
endif()

install(TARGETS _core LIBRARY DESTINATION tripguard)
