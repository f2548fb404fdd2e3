"""The self-contained HTML report. It needs the extra `report`."""
