# Compiles the target's sources a layer at a time. The compiler and clang-tidy then read the
# standard library's headers a dozen times, and not a hundred.
function(group_sources_by_layer target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    # Highway includes such a file once for each instruction set, so it stays alone.
    file(STRINGS ${source} includes_itself REGEX "^#define HWY_TARGET_INCLUDE")
    if(NOT includes_itself)
      string(REGEX MATCH ".*/(src|tests|bindings)/([a-z_]+)" layer ${source})
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP "layer_${CMAKE_MATCH_2}")
    endif()
  endforeach()
endfunction()
