"""The tags and attributes that we use, without their DW_TAG_ and DW_AT_."""

from typing import Final

CLASS_TYPE: Final = 0x02
STRUCTURE_TYPE: Final = 0x13
UNION_TYPE: Final = 0x17
INLINED_SUBROUTINE: Final = 0x1D
MODULE: Final = 0x1E
SUBPROGRAM: Final = 0x2E
NAMESPACE: Final = 0x39

SIBLING: Final = 0x01
NAME: Final = 0x03
STMT_LIST: Final = 0x10
LOW_PC: Final = 0x11
HIGH_PC: Final = 0x12
LANGUAGE: Final = 0x13
COMP_DIR: Final = 0x1B
ABSTRACT_ORIGIN: Final = 0x31
DECL_LINE: Final = 0x3B
SPECIFICATION: Final = 0x47
RANGES: Final = 0x55
CALL_FILE: Final = 0x58
CALL_LINE: Final = 0x59
LINKAGE_NAME: Final = 0x6E
STR_OFFSETS_BASE: Final = 0x72
ADDR_BASE: Final = 0x73
RNGLISTS_BASE: Final = 0x74
DWO_NAME: Final = 0x76
MIPS_LINKAGE_NAME: Final = 0x2007
GNU_DWO_NAME: Final = 0x2130
GNU_DWO_ID: Final = 0x2131
GNU_RANGES_BASE: Final = 0x2132
GNU_ADDR_BASE: Final = 0x2133

# What vendors had before the standard did.
STANDARD_NAMES: Final = {
    MIPS_LINKAGE_NAME: LINKAGE_NAME,
    GNU_DWO_NAME: DWO_NAME,
    GNU_ADDR_BASE: ADDR_BASE,
}
