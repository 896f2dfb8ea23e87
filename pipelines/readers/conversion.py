from xdeepfm.pipelines.readers.arrow_types import bytes_as_text as bytes_as_text, without_extension as without_extension, is_list as is_list, convert as convert, offsets_of as offsets_of  # noqa
from xdeepfm.pipelines.readers.arrow_types import match_by_name as by_spelling  # noqa
