from tests.records import model_table, option_reference, public_names

for record in (model_table, option_reference, public_names):
    record.PATH.write_text(record.generate(), encoding="utf-8")
