from tests.records import option_reference, public_names

for record in (option_reference, public_names):
    record.PATH.write_text(record.generate(), encoding="utf-8")
