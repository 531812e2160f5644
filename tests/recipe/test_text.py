from speed_strategy.recipe.text import printable


def test_control_characters_are_spelt_out_and_the_rest_is_kept():
    assert printable("\x1b[2J\r\x9b\u202e[b]é\n\t", "utf-8") == "\\x1b[2J\\r\\x9b\\u202e[b]é\n\t"


def test_character_that_the_output_cannot_encode_is_spelt_out():
    assert printable("é世", "cp1252") == "é\\u4e16"
